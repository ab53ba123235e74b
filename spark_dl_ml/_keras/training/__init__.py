"""What only training asks of Keras."""
