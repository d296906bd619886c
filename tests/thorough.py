"""The tests that `make test` leaves to `make test-all`, since CI has two cores.

Each needs a real model, or is a further case of what another test covers. These are parts of their ids.
"""

THOROUGH = (
    # On a real model.
    "test_the_quickstart_raises_the_held_out_score",
    "test_the_gguf_of_a_tuned_smollm2",
    "test_the_gguf_of_a_sentencepiece_model",
    "test_the_cells_and_the_terminal_commands_run[downloaded",
    # Further cases.
    "test_a_loss_that_turns_nan_ends_the_run_and_is_never_saved",
    "test_an_install_has_the_extension_and_runs_the_quickstart[git",
    "test_from_source_with_no_node",
    "test_the_buttons_merge_and_register",
    "test_a_panels_run_is_stopped_in_a_busy_kernel",
    "test_evaluations_and_samples_change_no_loss_of_a_qlora_run",
    "test_dpo_after_an_earlier_run",
    "test_a_base_model_learns_to_stop_at_a_token_that_was_never_trained[False",
    "test_a_classifier_learns_and_its_export_names_the_labels[decoder",
    "test_the_rendezvous_listens_on_the_first_nodes_address_alone",
    "test_lora_trains_under_the_users_own_offloading_json",
    "test_zero3_refuses_a_stop_token",
    "test_a_run_that_is_stopped_killed_and_resumed_ends_on_the_same_bits[trl",
    "test_grpo_with_a_teacher_on_two_nodes_of_another_host",
    "test_a_full_fine_tune_on_two_ranks_keeps_what_text_does_not_reach[qwen3_5-",
    "test_a_packed_full_fine_tune_gives_each_row_the_loss_that_it_has_alone[trl",
)
