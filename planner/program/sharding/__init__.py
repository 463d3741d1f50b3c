"""Says which part of each weight a rank holds, and what a change of layout must send."""
