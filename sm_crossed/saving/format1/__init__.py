"""Open the fits that release 0.1.0 saved. Only such fits, and their copies in a later format, load this package.

Those files hold a formula and its rows, or what its functions had learned, so they need the meanings of that release.
`functions` and `variables` keep those meanings, faults included. Never correct them.
"""
