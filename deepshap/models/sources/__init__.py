"""One loader per model source."""
