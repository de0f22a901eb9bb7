"""Every command and route as users call them, on a small and a large input, beside a peer or a floor."""
