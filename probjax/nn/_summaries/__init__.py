"""Tables of a model's layers, parameters and FLOPs."""
