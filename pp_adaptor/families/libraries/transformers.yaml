# PyTorch's models. A family's huggingface section says how they differ from Paddle's.
title: transformers
