"""Spares a call under `torch.compile` those of Dynamo's guards whose objects have not changed since they last held."""
