"""The device and backend interfaces, and the actions and buffers in which a backend describes its kernel calls."""
