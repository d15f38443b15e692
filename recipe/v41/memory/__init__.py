"""Where bytes live: the three stores (experts, KV and Engram), and the host memory and copies that they share."""
