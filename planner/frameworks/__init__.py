"""Other trainers: reading their configs as plans, and writing plans as their configs."""
