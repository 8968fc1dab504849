"""Loading one object from the user's code without running the rest of the script.

`statements` selects the statements that the object depends on, and `importer` executes them.
`mutations` refuses the script if a skipped statement could change the object, and `side_effects`
stops the executed statements from training a model or modifying existing files.
"""

from deepshap.models.sources.user_code.importer import (
    OBJECT_NAME,
    can_send_to_spawned_process,
    load_user_object,
)

__all__ = ["OBJECT_NAME", "can_send_to_spawned_process", "load_user_object"]
