"""The emitter of each kind of Triton kernel, and the parts that the emitters share."""
