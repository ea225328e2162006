"""All of a layer but attention, on Hopper. `layer` is the way in."""
