# A model that its authors built from Paddle's own layers.
title: plain Paddle
