"""Changes of form. Each is a function from a Model to a Model, and reads no tensor."""
