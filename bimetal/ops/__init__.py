"""The ops. Each checks its arguments once per kind of call, and keeps the resulting plan."""
