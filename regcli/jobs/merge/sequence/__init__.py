"""A dense sequence of sweeps: tracked against a local map, with loops closed between submaps."""
