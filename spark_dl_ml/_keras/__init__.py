"""What Keras does differently. `stages` and `loading` import no Keras; the other modules do."""
