"""The pass that turns each image into a record.

`image_pass` drives three stages that overlap in time: `loading` in DataLoader workers,
`batch_explainer` and `summarising` on the model's device, and `writer` in threads.
"""
