"""One replica on several hosts: the leader schedules, and the followers run its plans."""
