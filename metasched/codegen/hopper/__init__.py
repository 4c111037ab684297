"""Parts for sm_90a: TMA loads, `mbarrier` pipelines, `wgmma` main loops and sums across blocks."""
