"""What every layer uses: errors, limits, threads, progress and algebra on stacks of matrices."""
