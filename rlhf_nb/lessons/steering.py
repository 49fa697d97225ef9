from rlhf_nb.recipes import (
    best_strength,
    mixed,
    new_value_model,
    replies_to_learn_from,
    scored,
    value_source,
    vas_plan,
)
