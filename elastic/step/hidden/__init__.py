"""Finding hidden state: what a result depends on, and a joiner or a resume would not get.

`inventory` notes all that the Task can reach, as it was built. That something has changed since
proves nothing, as it may be a cache. So `search` rehearses a micro-batch twice, once as the worker
is and once as a joiner would be, and only another result makes a finding.
"""
