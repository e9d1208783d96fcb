"""Small helpers that know nothing of training. They import no other package of ours."""
