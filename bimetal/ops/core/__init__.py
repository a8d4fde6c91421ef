"""What every op is made with: its declaration, its launcher and the checks of its arguments."""
