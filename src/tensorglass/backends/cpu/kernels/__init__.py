"""The emitter of each kind of CPU kernel, and the parts that the emitters share."""
