"""A trace's spans and a block's live calls wait here, until their run ends or goes silent.

1. `staging` and `live`: redacted pieces join their run, in the transaction of their job. A block
   that ends sends an ordinary event, and storing that clears its pieces.
2. `scheduling`: a run that has waited long enough gets a job of its own.
3. `settling`: that job assembles and redacts the run with no lock, and then commits its logs
   together with the removal of its pieces. It crashes, is retried and fails like any other job.
"""
