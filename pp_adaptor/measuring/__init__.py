"""Measures the values of tensors for `stats` and `diff`, and says what stands out among them.

`readings` distributes the tensors to the workers, and `blocks` reads them. `surveying` and
`comparing` turn the values into the records of `figures`. The other modules report on those.
"""
