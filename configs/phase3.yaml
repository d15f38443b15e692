# Phase 3: a long context, and thinking unless a request turns it off.
version: 1
phase: 3
max_model_len: 512K
thinking: on
