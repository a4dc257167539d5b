"""Checks that can only refuse. None of them changes a figure, so no bound rests on them."""
