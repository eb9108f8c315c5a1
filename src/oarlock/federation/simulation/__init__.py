"""`oarlock fed simulate`: a real coordinator and real silo loops on one machine, without a network."""
