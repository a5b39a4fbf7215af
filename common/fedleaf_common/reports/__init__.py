"""report.html: one offline file made from the results alone."""
