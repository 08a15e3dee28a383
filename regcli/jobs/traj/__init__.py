"""`regcli traj`: an estimated trajectory against its reference."""
