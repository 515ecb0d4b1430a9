"""A template: a process that has done the work which its workers have in common, and forks them.

Start with `loop`. `warm` prepares the template of a backend, `safety` says whether a process may be forked, and
`identity` makes a fork a process of its own. The server's side is `despina.workers.templates`.
"""
