"""Shows plans, searches and runs: in a terminal, in a notebook, on a page and as records.

- `terminal` and `blocks` format text, tables and pictures, and know nothing of plans.
- `analysis/`, `plan_view`, `search_summary` and `sweep_point` work out what there is to show.
- `run_files`, `measured` and `measured_rollouts` read what a run recorded.
- `figures/` draws with matplotlib. `drawing` is the only way into it, and imports it when a figure is asked for.
- The other modules put that into words, and blocks and figures together into what a user sees.
"""
