docker run --gpus all -e HF_TOKEN lmsysorg/sglang:v0.5.20 \
  python3 -m sglang.launch_server --model-path deepseek-ai/DeepSeek-V3.2 \
  --tp 8 --kv-cache-dtype fp8_e4m3 --mem-fraction-static 0.92 --chunked-prefill-size 32768 --port 30000
