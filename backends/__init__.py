"""Everything that touches a driver or a compiler. Vendor bindings are imported only when a device needs them."""
