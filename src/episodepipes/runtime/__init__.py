"""Where jobs are performed: inline, on threads, on processes or on an executor."""
