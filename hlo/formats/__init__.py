"""The forms that modules are saved in. Each is read into a `Program`."""
