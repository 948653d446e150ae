"""What the tests share: the backends, the pool of variants, the strategies and the accuracy rule."""
