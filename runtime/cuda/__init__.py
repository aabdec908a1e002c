"""The GPU runtime."""
