#!/usr/bin/env bash
# plan.sh TRAIN: the CPU time of large plans and searches, the least of three. Exits with 1 if one is missed.
set -u
train=$1 missed=0 output=$(mktemp)
trap 'rm -f "$output"' EXIT
TIMEFORMAT='%U %S'

row() { # LABEL PARAMETERS SECONDS ARGUMENT...
    local verdict=ok user system
    read -r user system < <(for _ in 1 2 3; do
        { time "$train" --plan --json "${@:4}" >"$output"; } 2>&1
    done | sort -n)
    if ! grep -q "\"parameters\": $2," "$output" || ! awk "BEGIN { exit !($user < $3) }"; then
        verdict=MISSED missed=1
    fi
    printf '%-32s %6s %8s %7s  %s\n' "$1" "$user" "$system" "< $3" $verdict
}

llama=(68976648192 2 --config-file configs/llama2_70B.yaml)
deepseek=(671026419200 60 --seq-len 4096 --batch-size 2048 --steps 100 'model.model_config={model_type: deepseek_v3,
    hidden_size: 7168, intermediate_size: 18432, num_hidden_layers: 61, first_k_dense_replace: 3, vocab_size: 129280,
    num_attention_heads: 128, num_key_value_heads: 128, q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128,
    qk_rope_head_dim: 64, v_head_dim: 128, max_position_embeddings: 4096, tie_word_embeddings: false, n_group: 8,
    topk_group: 4, moe_config: {num_experts: 256, top_k: 8, moe_intermediate_size: 2048}}')

printf '%-32s %6s %8s %7s\n' 'CPU seconds' user system needed
row 'Llama 2 70B, plan for 16 GPUs' "${llama[@]}"
row 'Llama 2 70B, search for 16' "${llama[@]}" plan.gpus=16
row 'Llama 2 70B, search for 512' "${llama[@]}" plan.gpus=512
row 'DeepSeek-V3, search for 256' "${deepseek[@]}" plan.gpus=256
exit $missed
