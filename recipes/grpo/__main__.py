from recipes.grpo import GRPORecipe

if __name__ == "__main__":
    GRPORecipe.main()
