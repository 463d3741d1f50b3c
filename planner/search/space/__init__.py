"""Lists and prices the layouts that each call may take."""
