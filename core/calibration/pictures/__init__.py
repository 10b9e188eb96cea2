"""Pictures in rows: where they are kept, and how they are decoded. Nothing here imports torch."""
