# The mma loop's cost model, on every chip. These are estimates. Each chip's table has its rates, and NVIDIA's a fit.
version: 1
arch: [sm_*, gfx*]
costs:
  mma:
    launch_us: 1.55
    step_us: 0.03                # each step of K
    load_latency_us: 0.5         # each step's wait for memory, shared among the steps in flight
    promotion_us: 0.0144         # each promotion of 16 rows of a warp
    weight_scale_us: 0.005       # each weight scale in a promotion
    power_slowdown: 0.08         # share of the matrix units' time, on a full chip
    cached_token_speedup: 2.15   # times as fast as weights that tokens are loaded
    token_traffic: 2.9           # bytes of traffic to memory for each byte of tokens
    rows_traffic: 1.145          # times the traffic, where several rows of tiles share the weights
    split_rows_traffic: 1.48     # the same in a split, where they no longer run side by side
    output_bytes: 3.7            # loaded in the time that one result takes
    epilogue_sharing: 1          # exponent of the blocks on a processor; at 0, their K loops hide all epilogues but one
    exchange_us: 1.5             # of split-K's sums
    exchange_bytes: 3.52         # loaded in the time that one slice's sum takes
    load_overlap: 2              # exponent of the soft maximum of loading and multiplying, which the same warps do
    memory_overlap: 3            # exponent of the soft maximum of the K loop and memory
