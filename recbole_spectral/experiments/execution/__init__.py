"""Jobs, and their execution in this process, in local workers or on a cluster."""
