"""Shows plans, searches and runs: in a terminal, in a notebook, on a page and as records.

Each layer imports only from those above it:

1. `terminal` and `blocks` format text, tables and pictures, and know nothing of plans.
2. `analysis/`, `plan_view`, `search_summary` and `sweep_point` work out what there is to show.
3. `figures/` draws that with matplotlib.
4. `drawing` is the only way into `figures/`, and imports it when a figure is asked for.
5. The other modules put blocks and figures together into what a user sees.
"""
