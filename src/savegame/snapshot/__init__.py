"""The part of a save that stalls training: what changed is found and copied, for the writer to store later."""
