"""Does a cost grow faster than the job? Each job is done at a tenth of its size and at the whole."""
