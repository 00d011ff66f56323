#!/usr/bin/env bash
# The search for layouts, the refusal of a run that does not fit, the shipped configs, and the tables of other trainers.
# shellcheck disable=SC2317,SC2086  # tests are called by name, and overrides are split into words as a shell would
. tests/support/check.sh

shape=model.model_config

# The layouts of a JSON plan, a line each: bytes a rank, bytes a node, seconds, overrides.
layouts() {
    tr '{' '\n' <"$stdout" | sed -n -E \
        's/^"overrides": "([^"]*)", "[a-z_]*": ([0-9]*), "[a-z_]*": ([0-9]*), "[a-z_]*": ([^}]*)}.*/\2 \3 \4 \1/p'
}

# each_layout_is_as_claimed GPUS GB COMMAND...: pasted after the command, with the same global batch. The times may
# differ by the fraction $slack.
each_layout_is_as_claimed() {
    local gpus=$1 gb=$2 batch bytes host seconds overrides before=0 listed
    shift 2
    succeeds "$@" --plan --json plan.gpus="$gpus" plan.gpu_memory_gb="$gb"
    batch=$(member global_batch_size) listed=$(layouts)
    numbers "$(wc -l <<<"$listed") >= 5"
    equal "$(cut -d ' ' -f 4- <<<"$listed" | sed 's/ --zero.*//; s/ tokens.*//' | sort | uniq -d)" ''
    while read -r bytes host seconds overrides; do
        succeeds "$@" --plan --json $overrides
        equal "$(member bytes_per_rank) $(member host_bytes_per_node)" "$bytes $host"
        numbers "($(member estimated_step_seconds) / $seconds - 1) ^ 2 <= ${slack:-0} ^ 2"
        equal "$(member ranks) $(member global_batch_size)" "$gpus $batch"
        numbers "$bytes <= $gb * 1e9 && $seconds >= $before"
        before=$seconds
    done <<<"$listed"
}

test_each_listed_layout_takes_just_what_it_claims() {
    local wide=("$shape.hidden_size=1024" "$shape.intermediate_size=4096" "$shape.num_hidden_layers=6")
    each_layout_is_as_claimed 12 1.9 train "${wide[@]}" tokens.sequence_length=4096 tokens.global_batch_size=36
    each_layout_is_as_claimed 8 1.5 train "${wide[@]}" tokens.batch_accumulation_per_replica=3 # dp is left open
    each_layout_is_as_claimed 4 1.6 train_bare "${wide[@]}" --pp 2 parallelism.pp_engine=afab
}

# A search lists only a rank's own experts, so its time leaves out summing a double for each of the other tensors.
test_layouts_with_experts_take_just_what_they_claim() {
    local slack=1e-6 wide=("$shape={hidden_size: 1024, num_hidden_layers: 4, num_key_value_heads: 4}" --seq-len 1024)
    wide+=(tokens.global_batch_size=32 "$shape.moe_config={num_experts: 16, moe_intermediate_size: 1024}")
    each_layout_is_as_claimed 8 2.5 train "${wide[@]}" "$shape.model_type=mixtral" --optimizer muon
    each_layout_is_as_claimed 8 2.5 train "${wide[@]}" "$shape={model_type: deepseek_v3, first_k_dense_replace: 1,
        kv_lora_rank: 64, qk_nope_head_dim: 64, qk_rope_head_dim: 32, v_head_dim: 64}" checkpoints.checkpoint_interval=1
}

test_search_for_512_gpus() {
    each_layout_is_as_claimed 512 80 train_bare --config-file "$root/configs/llama2_70B.yaml"
    equal "$(member parameters)" 68976648192
}

test_plan_in_words() {
    succeeds train --plan --dp 2 --pp 2 plan.gpus=4 plan.card=A100
    says "rank's GPU" 'host memory:' 'a checkpoint: 0.4 MB' 'traffic in MB' 'dp 2 x accumulation 2 x micro-batch 1' \
        'embedding, 1.5 layers' '0.5 layers, head' 'these settings fit GPUs of 80 GB' 'estimate, not a measurement' \
        '4 x NVIDIA A100' '--dp 4 --tp 1 --pp 1'
    succeeds train --plan plan.gpus=4 plan.gpu_memory_gb=1
    says 'DO NOT FIT' 'no layout fits 4 GPUs of 1 GB'
    succeeds train --plan
    omits estimate
}

test_bad_cluster() {
    refuses train --plan plan.card=h1000
    complains plan.card h1000 'h100|h200'
    refuses train --plan plan.gpus=0
    complains plan.gpus
    refuses train --plan plan.gpus=8 --device cpu
    complains plan.gpus '--device cpu'
    refuses train --plan plan.gpus=8 plan.network_gbit_per_sec=0
    complains plan.network_gbit_per_sec
}

test_cluster_is_not_saved() {
    succeeds train --out run --steps 1 plan.gpus=512 plan.node_memory_gb=100
    equal "$(grep -c -e plan -e gpus run/1/config.yaml)" 0
}

# ---- Runs that do not fit

advice() { sed -n 's/^error: .*The nearest settings that fit these ranks: //p' "$stderr"; }

# advice_runs WANTED COMMAND...: it is refused, the advice has a wanted part, and with the advice the run is the same.
advice_runs() {
    local wanted=$1 overrides
    shift
    refuses "$@" --out advised
    complains 'GB free' "$wanted"
    overrides=$(advice)
    succeeds "$@" --out advised $overrides
    follows advised reference 1e-4 1 2
    rm -r advised
}

# A cap in GB on a node's memory, so many bytes below what the command's plan takes.
just_too_little() { # BYTES COMMAND...
    "${@:2}" --plan --json >"$stdout"
    awk -v bytes="$(member host_bytes_per_node)" -v less="$1" 'BEGIN { printf "%.9f", (bytes - less) / 1e9 }'
}

test_cpu_run_gets_a_smaller_micro_batch() {
    local run=(--steps 2 tokens.micro_batch_size=8 tokens.batch_accumulation_per_replica=1)
    run+=(parallelism.recompute_layer=true) # which would be as near
    export OMP_NUM_THREADS=1
    succeeds train "${run[@]}" --out reference plan.node_memory_gb="$(just_too_little -10 train "${run[@]}")"
    advice_runs 'tokens.micro_batch_size=4 tokens.global_batch_size=8' \
        train "${run[@]}" plan.node_memory_gb="$(just_too_little 100000 train "${run[@]}")"
}

test_cpu_ranks_are_told_to_shard() {
    needs_mpi
    local run=(--steps 2 --dp 2 "$shape.vocab_size=20000" checkpoints.save_final_state=false)
    export OMP_NUM_THREADS=1
    succeeds on 2 train "${run[@]}" --out reference
    advice_runs 'host memory' on 2 train "${run[@]}" plan.node_memory_gb="$(just_too_little 16000000 train "${run[@]}")"
}

# The emulator's card has 512 MiB that are kept for libraries, 64 MiB for the workspace, and 4 MiB more.
test_gpu_run_is_told_to_offload_and_the_host_must_hold_that() {
    needs_emulator
    local run=(--steps 2 --dtype float32 "$shape.vocab_size=5000" tokens.micro_batch_size=1)
    succeeds train "${run[@]}" --out reference
    export CUDA_HOST_MEMORY_MB=580
    advice_runs 'ranks: optimizer.offload=true' on_emulator train "${run[@]}"
    refuses on_emulator train "${run[@]}" optimizer.offload=true plan.node_memory_gb=0.04
    complains 'host memory' 'found 0.04 GB free' 'No layout of these ranks fits'
}

# ---- configs/ and docs/

# The FineWeb model's card says 1.82B, which counts its tied matrix twice.
test_configs_fit_their_cards_and_have_the_published_sizes() {
    local name parameters gpus gb more
    while read -r name parameters gpus gb more; do
        succeeds train_bare --config-file "$root/configs/$name.yaml" --plan --json $more
        equal "$name $(member parameters) $(member ranks) $(member fits)" "$name $parameters $gpus true"
        numbers "$(member bytes_per_rank) < $gb * 1e9 && $(member host_bytes_per_node) < 2e12"
        holds grep -q -e "-np $gpus " "$root/configs/$name.yaml"
        holds grep -q -e "of $gb GB" "$root/configs/$name.yaml"
    done <<END
llama2_7B 6738415616 8 80
llama2_13B 13015864320 8 80
llama2_70B 68976648192 16 80
llama3_8B 8030261248 8 80
llama3.2_3B_finetune 3212749824 2 40
fineweb_124M 123588864 8 80
fineweb_1.8B 1713670144 64 80
fineweb_1.8B 1816627200 64 80 $shape.tie_word_embeddings=false
END
}

# Each key in the tables' second column is one that --help lists, and is accepted with the value that is shown.
test_keys_for_megatron_and_deepspeed_exist() {
    local words word known
    words=$(sed -n '/^## From Megatron-LM/,$p' "$root/docs/migrating.md" | awk -F '|' '/^\| `/ { print $3 }' |
        tr -c -s 'a-zA-Z0-9_.=' '\n' | sort -u)
    numbers "$(wc -l <<<"$words") > 50"
    succeeds train --help
    known=$(sed 's/\.N\./.0./' "$stdout")
    for word in $words; do
        [[ $known == *$'\n'"  ${word%%=*}="* ]] || fault "found no key $word"
        [[ $word != *=* ]] || exits 0 train --plan $shape.head_dim=16 "$word"
    done
}

run_tests
