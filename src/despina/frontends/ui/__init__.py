"""The status page at /ui. `page` serves its files, and page.js, which imports the other scripts, runs it."""
