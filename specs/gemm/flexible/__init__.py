"""The GEMM whose tile, cluster and stages are all chosen for each call, by a cost model."""
