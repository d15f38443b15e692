"""Where bytes live: the workspace, the expert store, the KV store and the Engram reader."""
