from recipes.ppo import PPORecipe

if __name__ == "__main__":
    PPORecipe.main()
